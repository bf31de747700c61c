// Serves the Write view: lists the allowed models, keeps one loaded, and runs requests one at a time.
import { existsSync } from "node:fs";
import { basename, isAbsolute } from "node:path";
import pLimit from "p-limit";
import { z } from "zod";
import { type JobOptions, openWriter, type Writer, type WriterOptions } from "../index.ts";
import { DEFAULT_WRITER, findCheckpoint, identifyWriter } from "../pipeline/internal.ts";
import { NotFoundError } from "../util/errors.ts";
import { createDraftSet } from "./draft-set.ts";
import type { DraftView, ModelChoice, SamplingMode, WriteEvent, WriteRequestBody } from "./protocol.ts";
import type { RunsDirectory } from "./runs-directory.ts";

export type WriterModel = NonNullable<WriterOptions["model"]>;

const plan = z.record(z.string(), z.string());
export const writeRequestSchema: z.ZodType<WriteRequestBody> = z.strictObject({
  model: z.string(),
  prompt: z.string().regex(/\S/, "it is empty"),
  n: z.int().min(1).max(16),
  temperature: z.number().min(0).max(2),
  maxTokens: z.int().min(1).max(32_768),
  pinned: plan,
  unlike: z.array(plan).max(1024),
  compare: z.boolean(),
});

/** Each update contains all the text so far, so one update per token would send a quadratic amount of data. */
const UPDATE_INTERVAL_MS = 80;

export class WriteService {
  private readonly runsDirectory: RunsDirectory;
  private readonly extraModels: readonly WriterModel[];
  private readonly local: WriterOptions["local"];
  private readonly enqueue = pLimit(1);
  private readonly shutdownController = new AbortController();
  private loaded?: { model: WriterModel; weightsId?: string; writer: Writer };

  constructor(runsDirectory: RunsDirectory, extraModels: readonly WriterModel[], local: WriterOptions["local"]) {
    this.runsDirectory = runsDirectory;
    this.extraModels = extraModels;
    this.local = local;
  }

  /** Omits the models' paths and settings, which must stay on the server. */
  async listModelChoices(): Promise<ModelChoice[]> {
    return (await this.listModels()).map(({ id, label }) => ({ id, label }));
  }

  async write(request: WriteRequestBody, send: (event: WriteEvent) => void, requestSignal: AbortSignal): Promise<void> {
    const signal = AbortSignal.any([requestSignal, this.shutdownController.signal]);
    const choice = (await this.listModels()).find(({ id }) => id === request.model);
    if (!choice)
      throw new NotFoundError("That model is neither a run in the runs directory nor one given with --model");
    if (this.enqueue.activeCount > 0) send({ type: "info", message: "Waiting for an earlier request" });
    await this.enqueue(async () => {
      signal.throwIfAborted();
      send({ type: "info", message: `Loading ${choice.label}` });
      const writer = await this.loadWriter(choice.model, { signal, onProgress: send });
      send({ type: "aspects", aspects: writer.aspects });
      await writeDraftSet(writer, request, "branch", send, signal);
      if (request.compare) await writeDraftSet(writer, request, "plain", send, signal);
    });
  }

  close(): Promise<void> {
    this.shutdownController.abort(new Error("The studio has been shut down"));
    return this.enqueue(() => this.unloadWriter());
  }

  private async listModels(): Promise<(ModelChoice & { model: WriterModel })[]> {
    const createChoice = (model: WriterModel, i: number): ModelChoice & { model: WriterModel } => {
      const label = formatModelLabel(model);
      return { id: `model:${i}:${label}`, label, model };
    };
    const runs = this.runsDirectory.listRuns().map(async (name) => {
      // A corrupt run must not fail the whole list. The Runs view reports its error.
      const model = await findCheckpoint(this.runsDirectory.resolvePath(name))
        .then((checkpoint) => checkpoint && this.runsDirectory.resolvePath(checkpoint.directory))
        .catch(() => undefined);
      return model ? [{ id: `run:${name}`, label: `${name} (run)`, model }] : [];
    });
    const fallback = this.extraModels.length === 0 ? [DEFAULT_WRITER] : [];
    return [...this.extraModels.map(createChoice), ...(await Promise.all(runs)).flat(), ...fallback.map(createChoice)];
  }

  private async loadWriter(model: WriterModel, job: JobOptions): Promise<Writer> {
    const loaded = this.loaded?.model === model ? this.loaded : undefined;
    if (loaded && isHubId(model)) return loaded.writer;
    // A run may have been retrained, or a file or a server's weights replaced, under the same name.
    const weightsId = await identifyWriter(model, loaded?.weightsId ? [loaded.weightsId] : [], job);
    if (loaded && loaded.weightsId === weightsId) return loaded.writer;
    await this.unloadWriter();
    const writer = await openWriter({ ...job, model, local: this.local });
    this.loaded = { model, weightsId, writer };
    return writer;
  }

  private async unloadWriter(): Promise<void> {
    const writer = this.loaded?.writer;
    this.loaded = undefined;
    await writer?.close();
  }
}

/** A hub model stays at the commit that was loaded, so that no request waits for the hub. */
function isHubId(model: WriterModel): boolean {
  return typeof model === "string" && /^\w[\w./@-]*$/.test(model) && !existsSync(model);
}

/** Shows only the host of a URL, because the rest may contain a secret. */
function formatModelLabel(model: WriterModel): string {
  const name = typeof model === "string" ? model : (model.model ?? model.url);
  if (/^https?:\/\//i.test(name) && URL.canParse(name)) return new URL(name).host;
  return isAbsolute(name) ? basename(name) : name;
}

async function writeDraftSet(
  writer: Writer,
  { prompt, n, temperature, maxTokens, pinned, unlike }: WriteRequestBody,
  mode: SamplingMode,
  send: (event: WriteEvent) => void,
  signal: AbortSignal,
): Promise<void> {
  const drafts = Array.from({ length: n }, (): DraftView => ({ plan: {}, reasoning: "", answer: "", cut: false }));
  let lastUpdateTime = 0;
  send({ type: "info", message: mode === "branch" ? "Planning" : "Sampling plainly" });
  const result = await writer.write({
    ...{ prompt, n, temperature, maxTokens, mode, signal },
    ...(mode === "branch" && { pinned, unlike: unlike.map((plan) => ({ plan })) }),
    onRound: (round) => send({ type: "round", round }),
    onDraft({ index, ...parts }) {
      drafts[index] = { ...parts, cut: false };
      if (performance.now() - lastUpdateTime < UPDATE_INTERVAL_MS) return;
      lastUpdateTime = performance.now();
      send({ type: "drafts", mode, set: { drafts } });
    },
  });
  send({ type: "drafts", mode, set: { ...createDraftSet(result.drafts), tokens: result.usage.completionTokens } });
}
