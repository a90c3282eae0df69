"""Draw contact sheets, galleries, plots and a method's intermediate stages."""
