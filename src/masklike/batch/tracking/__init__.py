"""`masklike track`: find sequences, track their objects, and keep a resumable output directory."""
