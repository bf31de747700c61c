// The cluster engine: the weights live on a server that speaks the Tinker protocol.
import { z } from "zod";
import { removeCommitSuffix } from "../../model/hub/model-name.ts";
import type { Closable } from "../../util/disposable.ts";
import { ServerSetupError, SettingError } from "../../util/errors.ts";
import { mean } from "../../util/numbers.ts";
import type { JobOptions } from "../../util/progress.ts";
import type { Engine, Policy, PolicySpec, Sampler, SamplerSpec } from "../types.ts";
import { readState } from "./checkpoint.ts";
import { Connection, RequestRejectedError } from "./connection.ts";
import { assertExportable } from "./export-weights.ts";
import { createModel, loadModel } from "./open-model.ts";
import { RemotePolicy } from "./policy.ts";
import { createForwardPass, createTinkerReference, createVllmReference, type ReferenceModel } from "./reference.ts";
import type { RemoteModel } from "./remote-model.ts";
import type { TinkerSettings } from "./settings.ts";

/** The largest mean log-probability difference that rounding explains between two servers with the same weights. */
const MAX_LOGPROB_DIFFERENCE = 0.25;

const capabilitiesSchema = z.object({ supported_models: z.array(z.object({ model_name: z.string().nullish() })) });

async function listModelNames(connection: Connection, signal?: AbortSignal): Promise<string[]> {
  const request = { path: "get_server_capabilities", method: "GET" } as const;
  const { supported_models: models } = await connection.requestJson(request, capabilitiesSchema, signal);
  return models.flatMap(({ model_name: name }) => name ?? []);
}

interface ServerSession {
  connection: Connection;
  modelNames: Promise<string[]>;
}

/** Connects on first use, so a run that has finished needs no server, and again after a connection has failed. */
export class TinkerEngine implements Engine {
  private readonly settings: TinkerSettings;
  private scratchDirectory?: string;
  readonly addsTokens = false;
  /** The last one is current. Earlier ones stay open for the policies that use them. */
  private readonly sessions: ServerSession[] = [];

  /** Given a `scratchDirectory`, which it creates and deletes, it tests the export of weights before any training. */
  constructor(settings: TinkerSettings, scratchDirectory?: string) {
    this.settings = settings;
    this.scratchDirectory = scratchDirectory;
  }

  async openPolicy(spec: PolicySpec): Promise<Policy> {
    const rank = spec.tuning.mode === "lora" ? spec.tuning.rank : 0;
    const model = await this.openModel(spec, rank, spec.seed, spec.resume);
    await using cleanup = new AsyncDisposableStack();
    cleanup.defer(() => model.unload());
    await this.verifyServerProfile(model, spec);
    if (this.scratchDirectory && !spec.resume) {
      await assertExportable(model, spec, this.scratchDirectory);
      // One test covers every stage of the run.
      this.scratchDirectory = undefined;
    }
    const reference = spec.reference && (await this.openReference(spec, rank, model));
    cleanup.move();
    return new RemotePolicy(model, spec, reference);
  }

  /** SkyRL samples only from a model that is loaded. A new adapter changes nothing, so it equals the base model. */
  async openSampler(spec: SamplerSpec & Partial<PolicySpec>): Promise<Sampler & Closable> {
    const defaultRank = spec.tuning?.mode === "full" ? 0 : (spec.tuning?.rank ?? 1);
    const rank = spec.checkpoint ? (await readState(spec.checkpoint)).rank : defaultRank;
    return new RemotePolicy(await this.openModel(spec, rank, 0), spec);
  }

  async close(): Promise<void> {
    await Promise.all(this.sessions.map(({ connection }) => connection.close()));
  }

  private async openModel(spec: SamplerSpec, rank: number, seed: number, loadOptimizer = false): Promise<RemoteModel> {
    const { checkpoint } = spec;
    const state = checkpoint === undefined ? undefined : await readState(checkpoint);
    if (state && state.rank !== rank) {
      const trainedSetting = state.rank ? `tuning.rank=${state.rank}` : "tuning.mode=full";
      throw new SettingError(`${checkpoint} was trained with ${trainedSetting}`);
    }
    const { connection, modelNames } = this.getSession(spec);
    const baseModel = this.getBaseModelName(spec, await modelNames);
    const request = { baseModel, rank, seed };
    if (!state) return createModel(connection, request, spec);
    return loadModel(connection, { ...request, path: state.path, optimizer: loadOptimizer }, spec).catch((cause) => {
      if (!(cause instanceof RequestRejectedError)) throw cause;
      const hint = connection.isHosted
        ? `The key's account must have access to ${state.path}`
        : "The server needs the database and the checkpoint directory that it had when it saved";
      throw new ServerSetupError(`${checkpoint} cannot be loaded (${cause.message}). ${hint}`, { cause });
    });
  }

  /** Checks the name, because SkyRL accepts any name and trains the model that it has loaded. */
  private getBaseModelName(spec: SamplerSpec, modelNames: readonly string[]): string {
    const name = this.settings.model ?? removeCommitSuffix(spec.name);
    if (modelNames.includes(name)) return name;
    throw new ServerSetupError(
      `${this.settings.url} serves ${modelNames.join(", ")}, not ${name}. If that is the same model, give its name in tinker.model`,
    );
  }

  private getSession(job: JobOptions): ServerSession {
    const current = this.sessions.at(-1);
    if (current && !current.connection.hasFailed) return current;
    const connection = new Connection(this.settings, job);
    const session = { connection, modelNames: connection.open().then(() => listModelNames(connection, job.signal)) };
    session.modelNames.catch(() => {
      connection.hasFailed = true;
    });
    this.sessions.push(session);
    return session;
  }

  /** Checks with one small forward pass that the server decodes our messages and matches the configured profile. */
  private async verifyServerProfile(model: RemoteModel, { signal }: JobOptions): Promise<void> {
    const { server, url } = this.settings;
    const { outputs } = await model.runPass(createForwardPass([{ tokens: [0, 0] }]), signal).catch((error) => {
      throw error instanceof RequestRejectedError && error.status !== 400
        ? model.connection.createProtocolError(error.message)
        : error;
    });
    const isJax = outputs.includes("elementwise_loss");
    if (server !== "hosted" && isJax !== model.connection.profile.averagesLoss) {
      throw new SettingError(
        `tinker.server is ${server}, but ${url} ${isJax ? "answers" : "does not answer"} as skyrl-jax does`,
      );
    }
  }

  private async openReference(spec: PolicySpec, rank: number, policy: RemoteModel): Promise<ReferenceModel> {
    const { reference: server } = this.settings;
    const checkpoint = spec.reference?.checkpoint;
    if (!server) return createTinkerReference(await this.openModel({ ...spec, checkpoint }, rank, spec.seed));

    // The policy equals the reference before the first RL step, so a vLLM that serves the base model is detected.
    const reference = createVllmReference(server);
    const sequence = spec.example ?? { tokens: [0, 0], trained: [1] };
    const sources = [reference, createTinkerReference(policy)];
    const [[referenceLogprobs], [policyLogprobs]] = await Promise.all(
      sources.map((source) => source.computeLogprobs([sequence], spec.signal)),
    );
    const distance = mean(policyLogprobs.map((logprob, index) => Math.abs(logprob - referenceLogprobs[index])));
    if (checkpoint === spec.checkpoint && distance > MAX_LOGPROB_DIFFERENCE) {
      throw new SettingError(
        `tinker.reference must serve the model that RL starts from, but its log-probabilities differ by ${distance.toFixed(2)} on average`,
      );
    }
    return reference;
  }
}
