"""The web interface of `masklike app`: an HTTP shell around `masklike.annotation`."""
