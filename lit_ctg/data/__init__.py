"""Reading users' files, splits and resumable loaders."""
