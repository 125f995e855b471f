"""It adds its own number to the weights. Number 0 sends NaN, then the wrong shape, and then fails."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message, context):
    number = context.node_config["number"]
    weights = message.content["arrays"]["w"].numpy() + number
    if number == 0:
        weights = [weights * np.nan, np.zeros(5)][message.content["config"]["server-round"] - 1]
    content = {"arrays": ArrayRecord({"w": Array(weights)}), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)
