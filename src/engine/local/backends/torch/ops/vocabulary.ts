// The input embedding and the output head. An adapter adds trained rows to both.
import { EMBEDDING, getHeadName } from "../../../model.ts";
import type { TorchAdaptedModel } from "../adapted-model.ts";
import * as aten from "../runtime/aten.ts";
import type { Tensor } from "../runtime/tensor.ts";
import { uploadIndices } from "../runtime/transfer.ts";
import type { Tape, Variable } from "../tape.ts";
import { matmulToFloat } from "./float-matmul.ts";

export interface TrainedRows {
  /** [trained tokens, hiddenSize] */
  rows: Tensor;
  /** The same, followed by a row of zeros for every other token. */
  paddedRows: Tensor;
  /** i64 [trained tokens] */
  tokenIds: Tensor;
  /** i32 [vocabulary], into `paddedRows`. */
  rowIndices: Tensor;
}

/** The adapter's additions to an embedding matrix, if it has any, in the type of the activations. */
export function getTrainedRows(
  { model, adapter, vocabSize }: TorchAdaptedModel,
  name: string,
): TrainedRows | undefined {
  if (!adapter?.tensors.specs.has(`${name}.rows`)) return undefined;
  const { tensors, tokens } = adapter;
  return tensors.memoize(name, () => {
    const paddedRows = aten.full(model.device, model.precision, [tokens.length + 1, model.config.hiddenSize], 0);
    const rows = paddedRows.narrow(0, 0, tokens.length);
    aten.copyInto(rows, tensors.get(`${name}.rows`));
    const rowIndices = new Int32Array(vocabSize).fill(tokens.length);
    for (const [rowIndex, token] of tokens.entries()) rowIndices[token] = rowIndex;
    const tokenIds = uploadIndices(model.device, tokens, "i64");
    return { rows, paddedRows, tokenIds, rowIndices: uploadIndices(model.device, rowIndices) };
  });
}

/** i32 `tokenIds` give [tokens, hiddenSize]. */
export function embed(tape: Tape, tokenIds: Tensor): Variable {
  const { adaptedModel, gradients } = tape;
  const frozen = aten.indexSelect(adaptedModel.model.weights.get(EMBEDDING), 0, tokenIds);
  const trained = getTrainedRows(adaptedModel, EMBEDDING);
  const rowIndices = trained ? aten.indexSelect(trained.rowIndices, 0, tokenIds) : tokenIds;
  const output = trained ? aten.add(frozen, aten.indexSelect(trained.paddedRows, 0, rowIndices)) : frozen;

  return tape.record(output, trained !== undefined || tape.isTrained(EMBEDDING), (saved) => {
    saved.hold(rowIndices);
    return (gradient) => {
      if (!gradients) return;
      const total = trained ? aten.full(gradient.device, "f32", trained.paddedRows.shape, 0) : gradients.get(EMBEDDING);
      const indices = aten.cast(rowIndices, "i64").view(-1, 1).expand(1, gradient.shape[1]);
      aten.scatterAddInto(total, 0, indices, aten.cast(gradient, "f32"));
      if (trained) aten.addInto(gradients.get(`${EMBEDDING}.rows`), total.narrow(0, 0, trained.rows.shape[0]));
    };
  });
}

/** `hidden` [n, hiddenSize], already divided by the temperature, gives f32 [n, rows of the head]. */
export function computeLogits(adaptedModel: TorchAdaptedModel, hidden: Tensor): Tensor {
  const { model, vocabSize } = adaptedModel;
  const name = getHeadName(model.config);
  const logits = matmulToFloat(hidden, model.weights.get(name).transpose());
  const trained = getTrainedRows(adaptedModel, name);
  if (trained) {
    const columns = trained.tokenIds.view(1, -1).expand(0, hidden.shape[0]);
    aten.scatterAddInto(logits, 1, columns, matmulToFloat(hidden, trained.rows.transpose()));
  }
  const spareCount = logits.shape[1] - vocabSize;
  if (spareCount > 0) aten.fillInto(logits.narrow(1, vocabSize, spareCount), Number.NEGATIVE_INFINITY);
  return logits;
}
