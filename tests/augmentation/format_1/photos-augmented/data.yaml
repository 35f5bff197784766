train: images/train
val: images/train
nc: 1
names:
- part
