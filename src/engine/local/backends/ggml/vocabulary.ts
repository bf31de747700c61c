// The input embedding and the output head of a language model.
import { EMBEDDING, getHeadName } from "../../model.ts";
import type { Tensor } from "./runtime/tensor.ts";
import type { Tape, Variable } from "./tape.ts";

/** [choices, tokens]: 1 where a token is that choice. */
export function encodeOneHot(tokens: readonly number[], choices: readonly number[]): Float32Array {
  const choiceIndices = new Map(choices.map((id, index) => [id, index]));
  const values = new Float32Array(choices.length * tokens.length);
  tokens.forEach((token, i) => {
    const index = choiceIndices.get(token);
    if (index !== undefined) values[i * choices.length + index] = 1;
  });
  return values;
}

/** The adapter's trained offsets to rows of the embedding matrix `weightName`, if it has any. */
export function getTrainedEmbeddings({ adaptedModel }: Tape, weightName: string): Tensor | undefined {
  return adaptedModel.adapter?.tensors.tensors.get(`${weightName}.rows`);
}

/** ids [tokens] give [hiddenSize, tokens]. `selection` is their one-hot encoding over the adapter's tokens. */
export function lookUpEmbeddings(tape: Tape, ids: Tensor, selection?: Tensor): Tensor {
  const frozen = tape.g.gatherRows(tape.adaptedModel.model.weights.get(EMBEDDING), ids);
  const trainedEmbeddings = getTrainedEmbeddings(tape, EMBEDDING);
  if (!trainedEmbeddings || !selection) return frozen;
  return tape.g.add(frozen, tape.matmul.matmulLowRank(trainedEmbeddings, selection));
}

/** `lookUpEmbeddings` for tokens known when the graph is built, with its backward rule. */
export function embed(tape: Tape, tokens: readonly number[]): Variable {
  const { g, matmul, gradients } = tape;
  const createSelection = (choices: readonly number[]): Tensor =>
    g.input("f32", [choices.length, tokens.length], encodeOneHot(tokens, choices));
  const addedTokens = tape.adaptedModel.adapter?.tokens ?? [];
  const selection = tokens.some((token) => addedTokens.includes(token)) ? createSelection(addedTokens) : undefined;
  const requiresGrad =
    tape.isTrainable(EMBEDDING) || (selection !== undefined && tape.isTrainable(`${EMBEDDING}.rows`));

  return tape.record(lookUpEmbeddings(tape, g.indices(tokens), selection), requiresGrad, () => (dx) => {
    if (selection) tape.addParameterGradient(`${EMBEDDING}.rows`, () => matmul.computeWeightGradient(dx, selection));
    const accumulator = gradients?.tensors.get(EMBEDDING);
    if (!accumulator) return;
    const uniqueIds = [...new Set(tokens)];
    const ids = g.indices(uniqueIds);
    const updated = g.add(g.gatherRows(accumulator, ids), matmul.computeWeightGradient(dx, createSelection(uniqueIds)));
    g.addRoot(g.op("set_rows", accumulator, updated, ids));
  });
}

/** hidden [hiddenSize, n], already divided by the temperature, gives [padded vocabulary size, n]. */
export function computeTokenProbabilities(tape: Tape, hidden: Tensor): Tensor {
  const { g, matmul } = tape;
  const { model, adapter, vocabSize } = tape.adaptedModel;
  const name = getHeadName(model.config);
  let logits = matmul.linear(model.weights.get(name), hidden);

  const trainedEmbeddings = getTrainedEmbeddings(tape, name);
  if (trainedEmbeddings && adapter) {
    for (const { index, length } of findConsecutiveRuns(adapter.tokens)) {
      const logitOffsets = g.matmul(g.slice(trainedEmbeddings, 1, index, length), hidden);
      logits = g.addAt(logits, logitOffsets, 0, adapter.tokens[index]);
    }
  }
  const paddingCount = logits.shape[0] - vocabSize;
  if (paddingCount > 0) logits = g.addAt(logits, g.full(-1e30, [paddingCount, hidden.shape[1]]), 0, vocabSize);
  return g.softmax(logits);
}

function findConsecutiveRuns(ids: readonly number[]): { index: number; length: number }[] {
  const runs: { index: number; length: number }[] = [];
  ids.forEach((id, index) => {
    if (id === ids[index - 1] + 1) runs[runs.length - 1].length++;
    else runs.push({ index, length: 1 });
  });
  return runs;
}
