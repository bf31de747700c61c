// A reward model on vLLM or SGLang. It is sent token ids, so that neither server adds a BOS of its own.
import { isDeepStrictEqual } from "node:util";
import { z } from "zod";
import { RequestError } from "../../clients/http/request-error.ts";
import { RetryingClient } from "../../clients/openai/client.ts";
import { resolveModelName } from "../../clients/openai/discover.ts";
import type { HttpClient, RequestBody } from "../../clients/openai/http.ts";
import type { RewardServerSettings } from "../../clients/openai/settings.ts";
import { tokenize } from "../../clients/openai/tokenize.ts";
import type { Message } from "../../method/prompt.ts";
import { mapFailFast } from "../../util/abort.ts";
import { ServerSetupError } from "../../util/errors.ts";
import { commonPrefixLength } from "../../util/numbers.ts";
import type { JobOptions } from "../../util/progress.ts";
import type { Answered, Scorer } from "../types.ts";
import { toScoredMessages } from "./exchange.ts";

type Encode = (http: HttpClient, messages: readonly Message[]) => Promise<number[]>;

const OUTPUTS = {
  vllm: z.object({ data: z.tuple([z.object({ probs: z.array(z.number()) })]) }).transform(({ data }) => data[0].probs),
  sglang: z.object({ embedding: z.array(z.number()) }).transform(({ embedding }) => embedding),
};

/** A correct, a wrong and a degenerate answer: their raw scores will not all lie between 0 and 1. */
const PROBES = ["Seven times eight is 56.", "It is 12.", "zz zz zz"].map((answer) =>
  toScoredMessages({ prompt: { instruction: "What is seven times eight?" }, answer }),
);

/** An answer that could not be scored has no score, and the reason goes to `onProgress`. */
export async function openRewardServer(
  settings: RewardServerSettings,
  { signal, onProgress }: JobOptions = {},
): Promise<Scorer> {
  const { api, url, extraBody } = settings;
  const client = new RetryingClient(settings);
  const model = await resolveModelName(client, signal);
  const encode = await client.runOrThrow((http) => createServerEncoder(http, model), signal);

  async function classify(http: HttpClient, messages: readonly Message[], overrides?: RequestBody): Promise<number> {
    const ids = await encode(http, messages);
    // SGLang's /v1/classify applies a softmax, which makes 1 of any single score; its /classify does not.
    const body = api === "vllm" ? { model, input: ids, use_activation: false } : { input_ids: ids };
    const outputs = await http.requestJson("/classify", { ...body, ...extraBody, ...overrides }, OUTPUTS[api]);
    if (outputs.length === 1) return outputs[0];
    throw new RequestError("configuration", `${model} gives ${outputs.length} outputs, where a reward model gives one`);
  }

  /** A vLLM that does not know `use_activation` ignores it, and applies a sigmoid either way. */
  async function appliesSigmoid(http: HttpClient): Promise<boolean> {
    for (const probe of PROBES) {
      const score = await classify(http, probe);
      if (api !== "vllm" || "use_activation" in extraBody || score < 0 || score > 1) return false;
      if (Math.abs(score - (await classify(http, probe, { use_activation: true }))) > 0.01) return false;
    }
    return true;
  }

  if (await client.runOrThrow(appliesSigmoid, signal)) {
    throw new ServerSetupError(
      `${url}: the server squashes scores into 0..1, and rewards must be raw. Upgrade vLLM, or, if this is the ` +
        "model's own range, set extraBody.use_activation to false",
    );
  }

  async function scoreItem(item: Answered, signal: AbortSignal): Promise<number | undefined> {
    const result = await client.run((http) => classify(http, toScoredMessages(item)), signal);
    if (result.failure === undefined) return result.value;
    onProgress?.({ type: "warning", message: `${model} could not score an answer: ${result.failure}` });
    return undefined;
  }

  return { name: model, score: (items, signal) => mapFailFast(items, scoreItem, signal), close: () => client.close() };
}

/** The server's chat template, with the tokenizer's BOS where the template has none. */
async function createServerEncoder(http: HttpClient, model: string): Promise<Encode> {
  const applyTemplate = (http: HttpClient, messages: readonly Message[]): Promise<number[]> =>
    tokenize(http, model, { messages, add_generation_prompt: false });

  // An SGLang that does not know `add_generation_prompt` makes a user's turn of the answer, and opens another after it.
  const [probe] = PROBES;
  const withGenerationPrompt = await tokenize(http, model, { messages: probe, add_generation_prompt: true });
  const promptOnly = await tokenize(http, model, { messages: probe.slice(0, 1), add_generation_prompt: true });
  const withoutGenerationPrompt = await applyTemplate(http, probe);
  if (
    isDeepStrictEqual(withGenerationPrompt, withoutGenerationPrompt) &&
    commonPrefixLength(promptOnly, withoutGenerationPrompt) < promptOnly.length
  ) {
    throw new RequestError("configuration", "the server cannot render a finished conversation. Upgrade it");
  }

  const bare = await tokenize(http, model, { prompt: "a" });
  const [first] = await tokenize(http, model, { prompt: "a", add_special_tokens: true });
  const bos = first === bare[0] || first === withoutGenerationPrompt[0] ? [] : [first];
  return async (http, messages) => [...bos, ...(await applyTemplate(http, messages))];
}
