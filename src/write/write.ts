// N drafts from N different plans, with any model.
import type { z } from "zod";
import { type Aspect, DEFAULT_ASPECTS } from "../method/aspects.ts";
import { ModelRegistry } from "../registry/model-registry.ts";
import type { ModelJobOptions } from "../registry/types.ts";
import { createSignalCombiner } from "../util/abort.ts";
import { type Closable, makeDisposable } from "../util/disposable.ts";
import { validate } from "../util/validation.ts";
import { type NamedStrategy, openStrategy } from "./open-strategy.ts";
import { runRequest, validateRequest, type WriteRequest, type WriteResult } from "./request.ts";
import { writerSchema } from "./settings.ts";

export type WriterOptions = z.input<typeof writerSchema> & ModelJobOptions;
export type WriteOptions = WriterOptions & WriteRequest;

export interface Writer extends Closable {
  readonly name: string;
  readonly kind: NamedStrategy["kind"];
  /** Whether the model was trained on the tagged format, which fixes its aspects. */
  readonly trained: boolean;
  /** The aspects that it plans with, unless a request sets `aspects`. */
  readonly aspects: readonly Aspect[];
  /** Calls may overlap, and then share batches. */
  write(request: WriteRequest): Promise<WriteResult>;
}

/** Loads a model, writes once and frees it. */
export async function write(options: WriteOptions): Promise<WriteResult> {
  const { model, trained, contextTokens, local, ...request } = options;
  validateRequest(request);
  const { signal, onProgress } = request;
  await using writer = await openWriter({ model, trained, contextTokens, local, signal, onProgress });
  return await writer.write(request);
}

/** Loads a model for any number of requests. `signal` aborts only the loading; `close` aborts pending requests. */
export async function openWriter({
  signal,
  onProgress,
  local,
  ...options
}: WriterOptions = {}): Promise<Writer & AsyncDisposable> {
  const settings = validate(options, writerSchema, "write");
  await using cleanupOnError = new AsyncDisposableStack();
  const registry = cleanupOnError.use(new ModelRegistry({ signal, onProgress, local }));
  const strategy = await openStrategy(registry, settings);
  cleanupOnError.move();
  const closeController = new AbortController();
  const combineSignals = createSignalCombiner(closeController.signal);
  // Scorers and embedders load on first use, when the caller's `signal` no longer applies.
  registry.options.signal = closeController.signal;
  return makeDisposable<Writer>({
    name: strategy.name,
    kind: strategy.kind,
    trained: strategy.trained,
    aspects: strategy.aspects ?? DEFAULT_ASPECTS,
    write: (request) => runRequest(strategy, registry, request, combineSignals(request.signal)),
    close() {
      closeController.abort(new Error("The writer has been closed"));
      return registry.close();
    },
  });
}
