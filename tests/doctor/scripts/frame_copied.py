"""Forked workers read the objects in a DataFrame."""

import pandas as pd
from common import Rows, train
from torch.utils.data import DataLoader

TABLE = pd.DataFrame({"text": pd.Series([f"{i:0300d}" for i in range(200_000)], dtype=object), "label": 1})
train(DataLoader(Rows(lambda i: len(TABLE["text"].iat[i]), len(TABLE)), 256, True, num_workers=3))
