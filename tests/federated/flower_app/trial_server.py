import json
from pathlib import Path

import torch
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp

from stockade.federated.flower import RobustStrategy

app = ServerApp()


@app.main()
def main(grid, context):
    strategy = RobustStrategy("coordinate-median", fraction_evaluate=0, min_train_nodes=3, min_available_nodes=3)
    result = strategy.start(grid, ArrayRecord({"w": torch.zeros(2)}), num_rounds=3, timeout=120)
    outcome = {"w": result.arrays["w"].numpy().tolist(), "rounds": strategy.server.rounds}
    Path(context.run_config["result"]).write_text(json.dumps(outcome))
