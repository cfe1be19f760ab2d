"""Tables, plots and contact sheets. Nothing here trains or scores."""
