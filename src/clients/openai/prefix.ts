// A server that continues raw text, so that a plan can be forced and branched in the middle of the assistant's turn.

import type { Message } from "../../method/prompt.ts";
import { findThinkPrefill, removeThinkPrefill } from "../../method/think-block.ts";
import { mapFailFast } from "../../util/abort.ts";
import type { Closable } from "../../util/disposable.ts";
import type { JobOptions } from "../../util/progress.ts";
import type { Completion } from "../text-model.ts";
import type { TokenCounts } from "../usage.ts";
import { RetryingClient } from "./client.ts";
import { readCompletionStream } from "./completions.ts";
import { resolveModelName } from "./discover.ts";
import { type CompletionOptions, createDialect } from "./prefix-dialects.ts";
import type { PrefixApi, ServerSettings } from "./settings.ts";

export interface PrefixRequest extends CompletionOptions {
  /** A rendered chat, followed by the prefill. */
  prefix: string;
  /** One continuation is sampled per seed. */
  seeds: readonly number[];
  /** Called with a continuation's accumulated text. After a retry, the text restarts. */
  onText?: (continuationIndex: number, text: string) => unknown;
  /** Called with the token counts of each continuation. */
  onCount?: (tokens: TokenCounts) => void;
}

export interface PrefixServer extends Closable {
  readonly name: string;
  /** Whether the server's chat template leaves a `<think>` open. */
  prefillsThink(signal?: AbortSignal): Promise<boolean>;
  /** Applies the server's chat template with the generation prompt, and removes an unclosed `<think>`. */
  render(messages: readonly Message[], signal?: AbortSignal): Promise<string>;
  /** A continuation that is rejected or exhausts its retries has a `failure`, and does not affect the others. */
  complete(request: PrefixRequest, signal?: AbortSignal): Promise<Completion[]>;
}

export async function openPrefixServer(
  settings: ServerSettings & { api: PrefixApi },
  options: JobOptions = {},
): Promise<PrefixServer> {
  const client = new RetryingClient(settings);
  const name = await resolveModelName(client, options.signal);
  const { render, encode, stream } = createDialect(settings.api, name, settings);

  async function complete(request: PrefixRequest, signal?: AbortSignal): Promise<Completion[]> {
    const { prefix, seeds, stopTexts = [], onText } = request;
    const prompt = encode ? await client.runOrThrow((http) => encode(http, prefix), signal) : prefix;
    // One request per seed: the servers' `n` uses one seed for all choices, and their prefix caches share the prompt
    // anyway.
    async function completeSeed(seed: number, signal: AbortSignal, index: number): Promise<Completion> {
      const result = await client.run(
        (http) => readCompletionStream(stream(http, prompt, seed, request), stopTexts, (text) => onText?.(index, text)),
        signal,
      );
      if (result.failure !== undefined) return { text: "", stop: "stop", failure: result.failure };
      request.onCount?.(result.value.tokens);
      return result.value.completion;
    }
    return mapFailFast(seeds, completeSeed, signal);
  }

  return {
    name,
    async render(messages: readonly Message[], signal?: AbortSignal): Promise<string> {
      const text = await client.runOrThrow((http) => render(http, messages), signal);
      return removeThinkPrefill(text);
    },
    async prefillsThink(signal?: AbortSignal): Promise<boolean> {
      const text = await client.runOrThrow((http) => render(http, [{ role: "user", content: "Hello" }]), signal);
      return findThinkPrefill(text) !== "";
    },
    complete,
    close: () => client.close(),
  };
}
