// The IPC messages between the parent and the GGUF worker process.

import type { DeviceName } from "../../util/device.ts";
import type { Completion, TextRequest } from "../text-model.ts";
import type { TokenCounts } from "../usage.ts";

export interface GgufSettings {
  device?: DeviceName;
  threads?: number;
  path: string;
  contextTokens: number;
}

/** A request for one completion. */
export type GgufRequest = Omit<TextRequest, "seeds" | "onText" | "onCount"> & { seed: number; isStreaming: boolean };
export type GgufResult = Completion & TokenCounts;

export interface GgufInfo {
  /** The chat template leaves a `<think>` open. */
  prefillsThink: boolean;
}

export type WorkerRequest = { id: number } & (
  | { type: "load"; settings: GgufSettings }
  | { type: "complete"; request: GgufRequest }
  | { type: "abort" }
  /** Ends the continuation, which is then reported as done. */
  | { type: "stop" }
);

export type WorkerResponse = { id: number } & (
  | { type: "text"; text: string }
  | { type: "done"; result: GgufResult | GgufInfo }
  /** `code` is defined for an `InputError`. */
  | { type: "failed"; message: string; code?: string }
);
