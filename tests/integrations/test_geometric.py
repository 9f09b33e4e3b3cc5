import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataLoader

from pyloader import prefetch


def graph(i):
    return Data(x=torch.full((3, 2), float(i)), edge_index=torch.tensor([[0, 1], [1, 2]]))


def test_its_batches_outlive_their_originals():
    batches = list(prefetch(DataLoader(list(map(graph, range(4))), batch_size=2), "cpu"))
    assert [(batch.num_nodes, batch.num_edges, batch.num_graphs) for batch in batches] == [(6, 4, 2)] * 2
    assert [one.x[0, 0].item() for batch in batches for one in batch.to_data_list()] == [0, 1, 2, 3]


def test_graphs_with_several_kinds_of_node():
    graphs = HeteroData(user={"x": torch.zeros(3, 2)}, item={"x": torch.zeros(4, 2)})
    graphs["user", "buys", "item"].edge_index = torch.tensor([[0, 1], [1, 3]])
    (batch,) = prefetch(DataLoader([graphs] * 2, batch_size=2), "cpu")
    assert batch.num_nodes == 14 and batch["user", "buys", "item"].size() == (6, 8)
