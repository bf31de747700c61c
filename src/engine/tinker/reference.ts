// Log-probabilities of given tokens: from a model on the Tinker server or, where only one fits there, from a vLLM.
import { z } from "zod";
import { RetryingClient } from "../../clients/openai/client.ts";
import type { ServerSettings } from "../../clients/openai/settings.ts";
import { mapFailFast } from "../../util/abort.ts";
import type { Closable } from "../../util/disposable.ts";
import { ServerSetupError } from "../../util/errors.ts";
import type { Sequence } from "../types.ts";
import type { RemoteModel } from "./remote-model.ts";
import type { Pass } from "./wire.ts";

export interface ReferenceModel extends Closable {
  /** `[sequence][trained token]` */
  computeLogprobs(sequences: readonly Sequence[], signal?: AbortSignal): Promise<Float32Array[]>;
}

export function createForwardPass(sequences: readonly Pick<Sequence, "tokens">[]): Pass {
  const ones = new Float32Array(
    sequences.reduce((maxLength, { tokens }) => Math.max(maxLength, tokens.length), 0),
  ).fill(1);
  const data = sequences.map(({ tokens }) => ({ tokens, inputs: { weights: ones.subarray(0, tokens.length - 1) } }));
  return { loss: "cross_entropy", forwardOnly: true, data };
}

/** `logprobs` has a value for each token but the first. */
function selectLossPositions(logprobs: Float32Array, { trained }: Sequence): Float32Array {
  const values = new Float32Array(trained.length);
  for (let i = 0; i < trained.length; i++) values[i] = logprobs[trained[i] - 1];
  return values;
}

export function createTinkerReference(model: RemoteModel): ReferenceModel {
  return {
    close: () => model.unload(),
    async computeLogprobs(sequences, signal) {
      const { logprobs } = await model.runPass(createForwardPass(sequences), signal);
      return sequences.map((sequence, i) => selectLossPositions(logprobs[i], sequence));
    },
  };
}

const completionSchema = z.object({
  choices: z.tuple([z.object({ prompt_logprobs: z.custom<(Record<number, { logprob: number }> | null)[] | null>() })]),
});

export function createVllmReference(settings: ServerSettings): ReferenceModel {
  const client = new RetryingClient(settings);

  async function requestLogprobs({ tokens, trained }: Sequence, signal: AbortSignal): Promise<Float32Array> {
    const body = { model: settings.model, prompt: tokens, max_tokens: 1, prompt_logprobs: 0, ...settings.extraBody };
    const { choices } = await client.runOrThrow(
      (http) => http.requestJson("completions", body, completionSchema),
      signal,
    );
    return Float32Array.from(trained, (position) => {
      const logprob = choices[0].prompt_logprobs?.[position]?.[tokens[position]]?.logprob;
      if (logprob === undefined)
        throw new ServerSetupError(`${settings.url} returns no prompt_logprobs: tinker.reference must be a vLLM`);
      return logprob;
    });
  }

  return {
    close: () => client.close(),
    computeLogprobs: (sequences, signal) => mapFailFast(sequences, requestLogprobs, signal),
  };
}
