// Opens the models that settings name, each once and on first use, and closes them together.
import { createChatModel } from "../clients/chat-model.ts";
import type { ChatModel } from "../clients/types.ts";
import type { LocalEngine } from "../engine/local/engine.ts";
import type { Target } from "../engine/local/open-backend.ts";
import { type LocalSettings, localSchema } from "../engine/local/settings.ts";
import { getUntrainedSettings, loadRenderer } from "../model/chat/renderer.ts";
import { computeFingerprint } from "../model/checkpoint/fingerprint.ts";
import { type LocatedModel, locateModel } from "../model/checkpoint/metadata.ts";
import { RolloutGenerator } from "../rollout/generator.ts";
import type { EmbeddingMode, TextEmbedder } from "../scoring/embedders/embedder.ts";
import {
  createEmbeddingEquivalence,
  createJudgeEquivalence,
  withShortAnswerRule,
} from "../scoring/equivalence/equivalence.ts";
import { type EquivalenceSettings, isServer, type ModelSettings, toLocalModel } from "../scoring/settings.ts";
import type { Equivalence } from "../scoring/types.ts";
import { type DeviceName, deviceSchema } from "../util/device.ts";
import type { Closable } from "../util/disposable.ts";
import { validate } from "../util/validation.ts";
import { createLocalGenerate } from "./local-chat.ts";
import type { RegistryOptions } from "./types.ts";
import { identifyModel } from "./weights-identity.ts";

const engineSchema = localSchema.extend({ device: deviceSchema.default("auto") });

export class ModelRegistry implements Closable {
  readonly options: RegistryOptions;
  private readonly parent?: ModelRegistry;
  private readonly opened = new Map<string, Promise<Closable>>();
  private readonly engineSettings: LocalSettings;

  /** A `parent` provides the local engine, and keeps it open. */
  constructor(options: RegistryOptions = {}, parent?: ModelRegistry) {
    this.options = options;
    this.parent = parent;
    this.engineSettings = validate(options.local ?? {}, engineSchema, "local");
  }

  /** Calls `open` once for each `key`, and again if that failed. */
  getOrOpen<T extends Closable>(key: unknown, open: () => Promise<T>): Promise<T> {
    const name = JSON.stringify(key);
    if (this.opened.has(name)) return this.opened.get(name) as Promise<T>;
    const opening = open();
    this.opened.set(name, opening);
    opening.catch(() => this.opened.delete(name));
    return opening;
  }

  /** The engine on `device`, of which there is one. The default is the primary engine, on `local.device`. */
  async getLocalEngine(device?: DeviceName): Promise<LocalEngine> {
    if (this.parent) return this.parent.getLocalEngine(device);
    const target = await this.findSecondaryTarget(device);
    return this.getOrOpen(["local", target], async () => {
      const { openLocalEngine } = await import("../engine/local/engine.ts");
      // `local.memory` is the budget of the primary device alone.
      const overrides = target && { ...target, memory: undefined };
      return openLocalEngine({ ...this.engineSettings, ...overrides }, this.options);
    });
  }

  /** Whether a model that names `device` runs on the primary engine, and so shares its memory. */
  async isPrimaryDevice(device?: DeviceName): Promise<boolean> {
    return (await this.findSecondaryTarget(device)) === undefined;
  }

  /** Undefined if `device` is the primary engine's. */
  private async findSecondaryTarget(device?: DeviceName): Promise<Target | undefined> {
    if (device === undefined) return undefined;
    const { getGgmlDevice, resolveTarget } = await import("../engine/local/open-backend.ts");
    const primary = resolveTarget(this.engineSettings);
    const target = resolveTarget({ ...this.engineSettings, device });
    if (target.backend !== primary.backend) return target;
    if (target.device === primary.device) return undefined;
    if (target.backend === "torch") return target;
    // A process loads one build of ggml, for the first device that it opens, and `auto` resolves to that device
    // afterwards. So the primary engine opens first.
    const primaryDevice = getGgmlDevice((await this.getLocalEngine()).backend);
    return target.device === "auto" || target.device === primaryDevice ? undefined : target;
  }

  /** A run, a checkpoint, a directory or a hub id on the local engine. */
  openGenerator(
    model: string,
    device?: DeviceName,
  ): Promise<{ writer: RolloutGenerator; located: LocatedModel } & Closable> {
    return this.getOrOpen(["writer", model, device], async () => {
      const readerVersion = this.options.modelReaderVersion;
      const located = await locateModel(model, { ...this.options, readerVersion });
      const { directory, pinnedName, checkpoint } = located;
      const renderer = await loadRenderer(
        directory,
        checkpoint?.metadata ?? { ...getUntrainedSettings(), readerVersion },
      );
      const spec = {
        ...this.options,
        directory,
        name: pinnedName,
        tokenizer: renderer.tokenizer,
        checkpoint: checkpoint?.directory,
      };
      const sampler = await (await this.getLocalEngine(device)).openSampler(spec);
      return { writer: new RolloutGenerator(sampler, renderer), located, close: () => sampler.close() };
    });
  }

  openChat(settings: ModelSettings): Promise<ChatModel> {
    return this.getOrOpen(["chat", settings], async () => {
      const { cache } = this.options;
      const weightsId = cache && (await identifyModel(this, settings, "chat"));
      if (isServer(settings)) {
        return (await import("../clients/openai/chat.ts")).openChatServer(settings, { ...this.options, weightsId });
      }
      const { model, device } = toLocalModel(settings);
      const { writer, located } = await this.openGenerator(model, device);
      const identity = await computeFingerprint(located);
      return createChatModel(model, createLocalGenerate(writer), { cache, identity, weightsId });
    });
  }

  async openEmbedder(settings: ModelSettings): Promise<TextEmbedder> {
    if (isServer(settings)) {
      return this.getOrOpen(["embedder", settings], async () =>
        (await import("../scoring/embedders/server.ts")).openEmbeddingServer(settings, this.options),
      );
    }
    const { model, device } = toLocalModel(settings);
    // Two names of one device must not load an encoder's weights twice.
    return this.getOrOpen(["embedder", model, await this.findSecondaryTarget(device)], async () =>
      (await import("../scoring/embedders/local.ts")).openLocalEmbedder(this, { model, device }),
    );
  }

  /** `onFailure` gives the verdict for a pair that a judge could not decide. */
  async openEquivalence(
    settings: EquivalenceSettings,
    onFailure?: (reason: string) => boolean,
    embeddingMode?: EmbeddingMode,
  ): Promise<Equivalence> {
    if (settings.type === "classifier") {
      const { openClassifier } = await import("../scoring/equivalence/classifier.ts");
      return withShortAnswerRule(await this.getOrOpen(["equivalence", settings], () => openClassifier(this, settings)));
    }
    if (settings.type === "judge") {
      return withShortAnswerRule(createJudgeEquivalence(await this.openChat(settings.model), { onFailure }));
    }
    const embedder = await this.openEmbedder(settings.model);
    return withShortAnswerRule(
      createEmbeddingEquivalence(embeddingMode ? embedder.withMode(embeddingMode) : embedder, settings.threshold),
    );
  }

  async close(): Promise<void> {
    const results = await Promise.allSettled([...this.opened.values()].reverse());
    this.opened.clear();
    for (const result of results) if (result.status === "fulfilled") await result.value.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
