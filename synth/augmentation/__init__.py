"""`synth.augment`: writes augmented copies of a dataset."""
