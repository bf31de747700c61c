// Starts, stops and resumes runs. A config can import modules and write to any path, so the browser
// can only select an existing config and override the settings in `startRunSchema`.
import { z } from "zod";
import { type Config, loadConfig, type ProgressEvent, run } from "../index.ts";
import { listRecipes, METHODS } from "../pipeline/internal.ts";
import { ConflictError, getErrorMessage, InputError, NotFoundError } from "../util/errors.ts";
import type { RecipeChoices, RunSummary } from "./protocol.ts";
import type { RunsDirectory } from "./runs-directory.ts";

export const startRunSchema = z.strictObject({
  name: z.string().regex(/^[\p{L}\p{N}][\p{L}\p{N}_+.-]{0,63}$/u, "use up to 64 letters, digits and _ + . -"),
  recipe: z.string(),
  variant: z.string().optional(),
  overrides: z
    .strictObject({
      seed: z.int(),
      "sft.steps": z.int(),
      "rl.steps": z.int(),
      "rl.method": z.enum(METHODS),
      "rl.groupSize": z.int(),
      "rl.branching.branchFactor": z.int(),
      "rl.reward.diversityWeight": z.number(),
    })
    .partial()
    .default({}),
});

export interface RunJob extends Pick<RunSummary, "state" | "progress" | "notes" | "error"> {
  config: Config;
  /** Reloads the recipe that the job was started from. */
  reload?: () => Promise<Config>;
  controller: AbortController;
  completion?: Promise<void>;
}

const MAX_NOTE_COUNT = 20;

export class RunManager {
  private readonly runsDirectory: RunsDirectory;
  /** The latest job of each run since the studio started, by run name. */
  readonly jobs = new Map<string, RunJob>();

  constructor(runsDirectory: RunsDirectory) {
    this.runsDirectory = runsDirectory;
  }

  async listRecipeChoices(): Promise<RecipeChoices> {
    const shippedNames = listRecipes();
    const loadResults = await Promise.allSettled(shippedNames.map((name) => loadConfig(name)));
    const completeRecipes = shippedNames.filter((_, i) => loadResults[i].status === "fulfilled");
    return {
      recipes: [...this.runsDirectory.listConfigs(), ...completeRecipes],
      variants: shippedNames.filter((name) => !completeRecipes.includes(name)),
      methods: METHODS,
    };
  }

  async start({ name, recipe, variant, overrides }: z.output<typeof startRunSchema>): Promise<void> {
    const layers = [recipe, ...(variant ? [variant] : [])].map((layer) => {
      if (listRecipes().includes(layer)) return layer;
      if (this.runsDirectory.listConfigs().includes(layer)) return this.runsDirectory.resolvePath(layer);
      throw new NotFoundError(`"${layer}" is neither a shipped recipe nor a config in the runs directory`);
    });
    const output = this.runsDirectory.resolvePath(name);
    if (this.runsDirectory.hasEntry(name) && this.runsDirectory.listEntries(name).length > 0) {
      throw new ConflictError(`"${name}" exists already: resume it, or choose another name`);
    }
    const settings = Object.entries(overrides).map(([key, value]) => `${key}=${value}`);
    const loadRecipe = (): Promise<Config> => loadConfig({ extends: layers, output }, settings);
    this.launch(name, await loadRecipe(), loadRecipe);
  }

  async resume(name: string): Promise<void> {
    const job = this.jobs.get(name);
    if (!job) this.runsDirectory.requireRun(name);
    // A run that failed before its first stage has no config.yaml, and its recipe may have been corrected since.
    const config = await (this.runsDirectory.hasEntry(name, "config.yaml") ? this.readConfig(name) : job?.reload?.());
    if (!config) throw new NotFoundError(`"${name}" has no config.yaml: resume it with the command that started it`);
    this.launch(name, config, job?.reload);
  }

  /** Resolves once the finished steps are saved. */
  async stop(name: string): Promise<void> {
    const job = this.jobs.get(name);
    if (!job || !isActive(job)) throw new InputError(`"${name}" is not running in this studio`);
    job.state = "stopping";
    job.controller.abort(new Error("Stopped"));
    await job.completion;
  }

  async close(): Promise<void> {
    for (const [name, job] of this.jobs) if (isActive(job)) await this.stop(name);
  }

  /** A run writes its config only when its first stage begins. */
  async readConfig(name: string): Promise<Config | undefined> {
    if (!this.runsDirectory.hasEntry(name, "config.yaml")) return this.jobs.get(name)?.config;
    return {
      ...(await loadConfig(this.runsDirectory.resolvePath(name, "config.yaml"))),
      output: this.runsDirectory.resolvePath(name),
    };
  }

  private launch(name: string, config: Config, reload: RunJob["reload"]): void {
    const [activeName] = [...this.jobs].find(([, job]) => isActive(job)) ?? [];
    if (activeName) throw new ConflictError(`"${activeName}" is still running. The studio trains one run at a time`);
    const job: RunJob = { state: "running", notes: [], config, reload, controller: new AbortController() };
    const { signal } = job.controller;
    function onProgress(event: ProgressEvent): void {
      if (event.type === "progress") job.progress = event;
      else job.notes = [...job.notes, event.message].slice(-MAX_NOTE_COUNT);
    }
    this.jobs.set(name, job);
    job.completion = run({ config, signal, onProgress }).then(
      () => {
        job.state = "finished";
      },
      (error) => {
        job.state = error === signal.reason ? "stopped" : "failed";
        if (job.state === "failed") job.error = getErrorMessage(error);
      },
    );
  }
}

export function isActive({ state }: RunJob): boolean {
  return state === "running" || state === "stopping";
}
