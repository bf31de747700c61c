// Passes over complete sequences: validates them, and selects the hidden states that the head reads.
import { InputError, SettingError } from "../../../util/errors.ts";
import type { PassOptions, Sequence, TokenGradient } from "../../types.ts";
import type { AdaptedModel, BackendPassOptions, TokenHead } from "../backend.ts";
import { checkTokens } from "../model.ts";

/** Calls `onLogprob` for each trained token and, given `gradients`, adds to them the gradient that it returns. */
export function runForwardBackward(
  adaptedModel: AdaptedModel,
  sequences: readonly Sequence[],
  onLogprob: TokenGradient,
  options: BackendPassOptions & PassOptions,
): Promise<void> {
  const { temperature = 1 } = options;
  if (!(temperature > 0)) throw new SettingError(`temperature must be greater than 0; received ${temperature}`);
  for (const { tokens, trained } of sequences) {
    checkTokens(adaptedModel, tokens);
    if (trained.some((position, i) => !(position > (trained[i - 1] ?? 0) && position in tokens))) {
      throw new InputError(`trained must be ascending positions from 1 to ${tokens.length - 1}; received [${trained}]`);
    }
  }
  // The state at one position predicts the token at the next.
  const packable = sequences.map(({ tokens, trained }) => ({
    tokens,
    outputs: trained.map((position) => position - 1),
  }));
  const head: TokenHead = {
    temperature,
    getTarget: ({ sequence, index }) => sequences[sequence].tokens[sequences[sequence].trained[index]],
    onLogprob: ({ sequence, index }, logprob) => onLogprob(sequence, index, logprob),
  };
  return adaptedModel.model.backend.runTokenPass(adaptedModel, packable, head, options);
}

export async function computeLogprobs(
  adaptedModel: AdaptedModel,
  sequences: readonly Sequence[],
  options: BackendPassOptions & PassOptions,
): Promise<Float32Array[]> {
  const logprobs = sequences.map(({ trained }) => new Float32Array(trained.length));
  const recordLogprob: TokenGradient = (sequence, index, logprob) => {
    logprobs[sequence][index] = logprob;
    return 0;
  };
  await runForwardBackward(adaptedModel, sequences, recordLogprob, options);
  return logprobs;
}

/** The hidden state at each sequence's last token, through the score head if the model has one. */
export async function computeLastHiddenStates(
  adaptedModel: AdaptedModel,
  sequences: readonly (readonly number[])[],
  options: BackendPassOptions,
): Promise<Float32Array[]> {
  if (sequences.some(({ length }) => length === 0)) throw new InputError("An empty text has no score or embedding");
  for (const tokens of sequences) checkTokens(adaptedModel, tokens);
  const packable = sequences.map((tokens) => ({ tokens, outputs: [tokens.length - 1] }));
  return adaptedModel.model.backend.computeLastHiddenStates(adaptedModel, packable, options);
}
