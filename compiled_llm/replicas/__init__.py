"""Several copies of an engine on Ray: behind one endpoint, or as a stage of a dataset."""
