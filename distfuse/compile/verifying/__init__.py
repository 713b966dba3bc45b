"""`DISTFUSE_VERIFY=1`: each rewrite, kernel and library call against float64, on the data that it really got."""
