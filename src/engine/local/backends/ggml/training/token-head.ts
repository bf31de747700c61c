// Log-probabilities of target tokens, and the gradient of any loss on them. Logits exist for one chunk of tokens at a
// time: the host converts a chunk's log-probabilities to loss weights before its probabilities are freed.
import { range, splitIntoChunks } from "../../../../../util/numbers.ts";
import type { TokenHead } from "../../../backend.ts";
import { getHeadName } from "../../../model.ts";
import type { Tensor } from "../runtime/tensor.ts";
import type { Tape } from "../tape.ts";
import { computeTokenProbabilities, getTrainedEmbeddings } from "../vocabulary.ts";
import type { OutputHead } from "./pass.ts";

/** Probabilities are f32, so log-probabilities are clamped at about −87. The gradient is correct below that too. */
const MIN_PROBABILITY = 2 ** -126;
/** Rows of the head's weight per backward matmul, so that they stay in the cache. */
const VOCAB_CHUNK_SIZE = 2048;

export function createTokenHead({ temperature, getTarget, onLogprob }: TokenHead): OutputHead {
  return (tape, hidden, outputs) => {
    const { g, adaptedModel } = tape;
    const [hiddenSize, tokenCount] = hidden.tensor.shape;
    const chunkSize = g.device.kind !== "cpu" || tape.isTrainable(getHeadName(adaptedModel.model.config)) ? 256 : 96;
    // One row for each output, and a final zero row for the tokens without an output.
    let dOutputs = hidden.requiresGrad ? g.zeros([hiddenSize, outputs.length + 1]) : undefined;

    splitIntoChunks(outputs, chunkSize).forEach((chunk, index) => {
      const h = g.scale(g.gatherRows(hidden.tensor, g.indices(chunk.map(({ row }) => row))), 1 / temperature);
      const probabilities = computeTokenProbabilities(tape, h);
      const flatProbabilities = g.reshape(probabilities, [1, probabilities.shape[0] * chunk.length]);
      const targets = g.indices(chunk.map((output, i) => i * probabilities.shape[0] + getTarget(output)));
      const targetProbabilities = g.addOutput(g.gatherRows(flatProbabilities, targets));
      const weights = g.input("f32", [1, chunk.length]);
      g.endStage(() => {
        const logprobs = g.device.read(targetProbabilities).map((p) => Math.log(Math.max(p, MIN_PROBABILITY)));
        const lossWeights = logprobs.map((logprob, i) => -onLogprob(chunk[i], logprob));
        g.setInput(weights, lossWeights);
      });
      if (!dOutputs) return;
      // ∂loss/∂logits = weight · (p − one-hot)
      const flatGradient = g.op("set_rows", flatProbabilities, g.scale(targetProbabilities, 1, -1), targets);
      const dLogits = g.reshape(flatGradient, probabilities.shape);
      const unweighted = g.buildBackward(() => backpropagateHead(tape, dLogits, g.multiply(h, weights)));
      const dH = g.multiply(unweighted, weights);
      dOutputs = g.addAt(dOutputs, g.scale(dH, 1 / temperature), 1, index * chunkSize);
    });

    const outputIndices = new Int32Array(tokenCount).fill(outputs.length);
    for (const [i, { row }] of outputs.entries()) outputIndices[row] = i;
    tape.addGradient(hidden, () => g.gatherRows(dOutputs as Tensor, g.indices(outputIndices)));
  };
}

/** Returns weightᵀ · dLogits for dLogits [vocabulary, n], and accumulates the weight's gradient if it is trainable. */
function backpropagateHead(tape: Tape, dLogits: Tensor, weightedHidden: Tensor): Tensor {
  const { g, matmul, adaptedModel } = tape;
  const name = getHeadName(adaptedModel.model.config);
  const weight = adaptedModel.model.weights.get(name);
  const [vocabSize, outputCount] = dLogits.shape;
  const weightGradient = tape.gradients?.tensors.get(name);

  const computeChunkGradient = (start: number): Tensor => {
    const length = Math.min(VOCAB_CHUNK_SIZE, vocabSize - start);
    const key = `${name} ${start}`;
    const chunk = g.slice(weight, 1, start, length);
    // The vocabulary is padded to complete blocks, so a cached chunk needs no further padding.
    const transposed =
      adaptedModel.transposedWeights?.getOrCreate(g, matmul, key, [chunk]) ??
      g.memoize(key, () => matmul.transposeToOperand(chunk));
    const dChunk = g.slice(dLogits, 0, start, length);
    if (weightGradient) {
      const accumulator = g.slice(weightGradient, 1, start, length);
      g.addRoot(g.op("add_inplace", accumulator, matmul.computeWeightGradient(weightedHidden, dChunk)));
    }
    return g.matmul(transposed, g.copy(dChunk, matmul.type));
  };
  let total = computeChunkGradient(0);
  for (let start = VOCAB_CHUNK_SIZE; start < vocabSize; start += VOCAB_CHUNK_SIZE)
    total = g.addRoot(g.add(total, computeChunkGradient(start)));

  const trainedEmbeddings = getTrainedEmbeddings(tape, name);
  const tokens = adaptedModel.adapter?.tokens ?? [];
  if (!trainedEmbeddings) return total;
  const indices = g.indices(range(outputCount).flatMap((i) => tokens.map((token) => i * vocabSize + token)));
  const gathered = g.gatherRows(g.reshape(dLogits, [1, vocabSize * outputCount]), indices);
  const dTrainedLogits = g.reshape(gathered, [tokens.length, outputCount]);
  tape.addParameterGradient(`${name}.rows`, () => matmul.computeWeightGradient(weightedHidden, dTrainedLogits));
  return g.add(total, matmul.matmulLowRank(trainedEmbeddings, dTrainedLogits));
}
