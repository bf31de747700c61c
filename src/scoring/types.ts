// The interfaces of the models that measure quality and similarity. They take text.

import type { LocalEngine } from "../engine/local/engine.ts";
import type { LocalSettings } from "../engine/local/settings.ts";
import type { Prompt } from "../method/prompt.ts";
import type { ReaderVersion } from "../model/config/reader-version.ts";
import type { DeviceName } from "../util/device.ts";
import type { Closable } from "../util/disposable.ts";
import type { JobOptions } from "../util/progress.ts";

export interface Answered {
  prompt: Prompt;
  answer: string;
}

export interface Scorer extends Closable {
  /** Says in output what the scores come from. */
  readonly name: string;
  /** Raw, unbounded scores; undefined where scoring failed. */
  score(items: readonly Answered[], signal?: AbortSignal): Promise<(number | undefined)[]>;
}

export interface Embedder extends Closable {
  readonly name: string;
  /** Vectors of length 1. */
  embed(texts: readonly string[], signal?: AbortSignal): Promise<Float32Array[]>;
}

/** Whether two answers to one prompt say the same thing. */
export interface Equivalence extends Closable {
  readonly name: string;
  areEquivalent(
    prompt: Prompt,
    pairs: readonly (readonly [string, string])[],
    signal?: AbortSignal,
  ): Promise<boolean[]>;
}

/** What opening a local model needs. The engine opens on demand, after the model's files have been validated. */
export interface LocalModelLoader {
  readonly options: JobOptions & { local?: Partial<LocalSettings>; modelReaderVersion?: ReaderVersion };
  getLocalEngine(device?: DeviceName): Promise<LocalEngine>;
}
