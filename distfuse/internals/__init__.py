"""Every private name of torch and Triton that distfuse uses, so that a new version breaks in one place."""
