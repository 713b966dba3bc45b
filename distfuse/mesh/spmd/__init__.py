"""From a graph of whole tensors, some of them annotated, to one rank's graph with collectives."""
