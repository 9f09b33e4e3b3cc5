#include "gather/plan.h"

namespace pyloader {

void Plan::add(Field field) {
  const auto output = [&](Output::Kind kind, bool on_host) { outputs.push_back({kind, on_host, fields.size()}); };
  draws |= field.decoder || field.slicing || field.form == Form::kKeys;
  measures |= field.decoder && field.decoder->needs_measuring();
  const bool own = field.form != Form::kDecoded && field.form != Form::kOffsets;
  if (own) output(field.form == Form::kObjects ? Output::kObjects : Output::kTensor, field.on_host);
  if (field.form == Form::kRagged || field.form == Form::kOffsets) {
    output(Output::kTensor, field.on_host);
    output(Output::kHostTwin, true);
  }
  if (field.mask_on_host) output(Output::kTensor, *field.mask_on_host);
  if (field.padding.sizes_on_host) output(Output::kTensor, *field.padding.sizes_on_host);
  for (size_t i = own; field.decoder && i < field.decoder->outputs.size(); ++i) {
    output(field.decoder->outputs[i].shape ? Output::kTensor : Output::kTensorPerRow, field.on_host);
  }
  fields.push_back(std::move(field));
}

std::vector<Layout> Plan::inputs() const {
  std::vector<Layout> nodes;
  for (const Field& field : fields) {
    if (!field.decoder && field.layout.kind != Kind::kNull) nodes.push_back(field.layout);
    if (field.entries) nodes.push_back(field.entries->of);
    if (!field.decoder || field.entries) continue;
    for (const RowDecoder::Path& path : field.decoder->inputs) nodes.push_back(field.layout.at(path));
  }
  return nodes;
}

}  // namespace pyloader
