// A model that continues a prefilled reply: on the local engine, in a GGUF file or on a prefix server.

import type { Segment } from "../method/format.ts";
import type { Message } from "../method/prompt.ts";
import type { SamplingSettings } from "./types.ts";
import type { TokenCounts } from "./usage.ts";

export interface TextRequest extends SamplingSettings {
  messages: readonly Message[];
  /** The start of the reply. */
  prefill: readonly Segment[];
  /** One completion is sampled per seed. */
  seeds: readonly number[];
  maxTokens: number;
  stopTexts?: readonly string[];
  /** Special tokens that must be kept in the text. */
  tags?: readonly string[];
  /** Called with a completion's accumulated text after each token. Returning `STOP_DECODING` ends it. */
  onText?: (completionIndex: number, text: string) => unknown;
  onCount?: (tokens: TokenCounts) => void;
}

export interface Completion {
  /** Without the stop text. */
  text: string;
  stop: "stop" | "length";
  /** The stop text that matched. Undefined if the model ended its turn. */
  stopText?: string;
  /** The error message of a failed request. `text` is then empty. */
  failure?: string;
}

/** `[request][seed]` */
export type TextModel = (requests: readonly TextRequest[], signal?: AbortSignal) => Promise<Completion[][]>;

export function findFirstStopText(text: string, stopTexts: readonly string[]): string | undefined {
  return stopTexts.filter((stop) => text.includes(stop)).sort((a, b) => text.indexOf(a) - text.indexOf(b))[0];
}

/** Truncates `text` at the earliest of `stopTexts`. */
export function createCompletion(
  text: string,
  stop: Completion["stop"],
  stopTexts: readonly string[] = [],
): Completion {
  const stopText = findFirstStopText(text, stopTexts);
  return stopText
    ? { text: text.slice(0, text.indexOf(stopText)), stop: "stop", stopText }
    : { text: trimIncompleteUtf8(text), stop };
}

/** A stream can end inside a UTF-8 sequence, which decodes to U+FFFD. */
export function trimIncompleteUtf8(text: string): string {
  return text.replace(/\ufffd+$/, "");
}
