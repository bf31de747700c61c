// Log-probabilities of given tokens in f32, and the gradient of any loss on them. Logits exist for one chunk at a time.
import { splitIntoChunks } from "../../../../../util/numbers.ts";
import type { TokenHead } from "../../../backend.ts";
import type { OutputPosition } from "../../../batching/packing.ts";
import { getHeadName } from "../../../model.ts";
import { accumulateMatmul } from "../ops/float-matmul.ts";
import { computeLogits, getTrainedRows } from "../ops/vocabulary.ts";
import * as aten from "../runtime/aten.ts";
import { Scope, withScope } from "../runtime/scope.ts";
import type { Tensor } from "../runtime/tensor.ts";
import { download, upload, uploadIndices } from "../runtime/transfer.ts";
import { type Tape, yieldAndCheckSignal } from "../tape.ts";
import type { Head } from "./pass.ts";

/** Each chunk waits for the device once, so chunks are as long as the memory plan allows. */
export function getHeadChunkLength(packTokens: number): number {
  return Math.min(1024, Math.ceil(packTokens / 4));
}

export function createTokenHead(head: TokenHead, chunkLength: number, signal?: AbortSignal): Head {
  return async (tape, hidden, outputs) => {
    const { device, dtype, shape } = hidden.tensor;
    using owner = new Scope();
    const hiddenGradient = hidden.requiresGrad ? owner.run(() => aten.full(device, dtype, shape, 0)) : undefined;
    for (const chunk of splitIntoChunks(outputs, chunkLength)) {
      withScope(() => runChunk(tape, head, hidden.tensor, chunk, hiddenGradient));
      await yieldAndCheckSignal(signal);
    }
    if (hiddenGradient) tape.addGradient(hidden, hiddenGradient);
  };
}

function runChunk(
  tape: Tape,
  head: TokenHead,
  hidden: Tensor,
  outputs: readonly OutputPosition[],
  hiddenGradient?: Tensor,
): void {
  const { adaptedModel, gradients } = tape;
  const { device, dtype } = hidden;
  const indices = [...outputs.map(({ row }) => row), ...outputs.map((output) => head.getTarget(output))];
  const uploaded = uploadIndices(device, indices, "i64").view(2, -1);
  const rowIndices = uploaded.select(0, 0);
  const targets = uploaded.select(0, 1).view(-1, 1);

  const scaled = aten.multiply(aten.indexSelect(hidden, 0, rowIndices), 1 / head.temperature);
  const distributions = computeLogits(adaptedModel, scaled);
  aten.logSoftmaxInto(distributions, 1, false, distributions);
  const chosen = aten.gather(distributions, 1, targets);
  const logprobs = download(chosen);
  const computeLossWeights = (): Float32Array => logprobs.map((logprob, i) => -head.onLogprob(outputs[i], logprob));
  if (!hiddenGradient || !gradients) {
    computeLossWeights();
    return;
  }

  // ∂loss/∂logits = weight · (p − one-hot). The weight scales whole rows, so it is applied to the small matrices, and the
  // device works on the large ones while the host evaluates the loss.
  const name = getHeadName(adaptedModel.model.config);
  const errors = dtype === "f32" ? distributions : aten.empty(device, dtype, distributions.shape);
  aten.expInto(distributions, errors);
  aten.scatterInto(errors, 1, targets, aten.cast(aten.expm1(chosen), dtype));
  const rowGradient = aten.matmul(errors, adaptedModel.model.weights.get(name), 1 / head.temperature);
  const weights = upload(device, computeLossWeights()).view(-1, 1);
  const weighted = aten.cast(aten.multiply(scaled, weights), dtype);

  const trained = getTrainedRows(adaptedModel, name);
  if (trained) {
    const trainedErrors = aten.indexSelect(errors, 1, trained.tokenIds);
    aten.matmulInto(rowGradient, trainedErrors, trained.rows, rowGradient, 1 / head.temperature);
    accumulateMatmul(gradients.get(`${name}.rows`), trainedErrors.transpose(), weighted);
  }
  if (tape.isTrained(name)) accumulateMatmul(gradients.get(name), errors.transpose(), weighted);
  aten.indexCopyInto(hiddenGradient, 0, rowIndices, aten.cast(aten.multiply(rowGradient, weights), dtype));
}
