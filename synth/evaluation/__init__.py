"""`synth.evaluate`: detection metrics and their plots."""
