// The torch-facing module, as one unit: each file alone would spend most of its time on the same headers of torch.

#include "bindings/torch/module.cpp"
#include "bindings/torch/plain_items.cpp"
#include "transfer/copier.cpp"
#include "transfer/forks.cpp"
#include "transfer/host_pool.cpp"
#include "transfer/lead.cpp"
#include "transfer/link.cpp"
#include "transfer/loans.cpp"
#include "transfer/pinned_pool.cpp"
#include "transfer/stager.cpp"
#include "transfer/streams.cpp"
#include "transfer/tensor_delivery.cpp"
