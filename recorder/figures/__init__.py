"""A run's figures and alarms, which the report, the viewer and the metrics all take from here."""
