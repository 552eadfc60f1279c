"""Readers and writers of datasets. Their dependencies are imported on first use."""
