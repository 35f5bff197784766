"""`synth.report`: dataset statistics and the domain gap to real photos, as one HTML page."""
