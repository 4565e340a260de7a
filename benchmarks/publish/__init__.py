"""The manual's tables, chart and headline figures, made from saved runs."""
