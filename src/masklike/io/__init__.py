"""Read and write images, masks and annotation formats. No module in this package imports torch."""
