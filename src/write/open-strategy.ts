// Detects the kind of model that the settings name, and opens the matching strategy.
import { statSync } from "node:fs";
import type { z } from "zod";
import type { TextModel } from "../clients/text-model.ts";
import { DEFAULT_ASPECTS } from "../method/aspects.ts";
import { getPlannedAspects } from "../method/format.ts";
import type { ModelRegistry } from "../registry/model-registry.ts";
import { NotFoundError, UnsupportedError } from "../util/errors.ts";
import { resolveUserPath } from "../util/files.ts";
import { createChatStrategy } from "./chat-strategy.ts";
import { openPrefixStrategy } from "./prefix-strategy.ts";
import { parseModelSource, type writerSchema } from "./settings.ts";
import type { WriterStrategy } from "./strategy.ts";
import { createLocalTextModel, createServerTextModel } from "./text-models.ts";
import { createTrainedStrategy } from "./trained-strategy.ts";

export interface NamedStrategy extends WriterStrategy {
  name: string;
  kind: "embedded" | "gguf" | "prefix" | "chat";
  /** The base model, if it runs on the local engine. */
  base?: string;
}

/** `registry` owns the models that this opens. */
export async function openStrategy(
  registry: ModelRegistry,
  settings: z.output<typeof writerSchema>,
): Promise<NamedStrategy> {
  const { trained, contextTokens } = settings;
  const model = parseModelSource(settings.model);
  const { signal, local } = registry.options;
  const openWithPrefill = (textModel: TextModel, prefillsThink: boolean): Promise<WriterStrategy> =>
    openPrefixStrategy(textModel, { trained, prefillsThink, aspects: DEFAULT_ASPECTS, signal });

  if (typeof model !== "string") {
    const { api: configuredApi, ...server } = model;
    const api =
      configuredApi ?? (await (await import("../clients/openai/discover.ts")).detectPrefixApi(server, signal));
    const { prices } = server;
    if (api === undefined || api === "chat") {
      if (trained)
        throw new UnsupportedError(
          `${server.url}: trained is set, which requires a server that continues a prefix, but this one supports only chat`,
        );
      const chat = await registry.openChat(server);
      return { ...createChatStrategy(chat), name: chat.name, kind: "chat", prices };
    }
    const { openPrefixServer } = await import("../clients/openai/prefix.ts");
    const prefixServer = await registry.getOrOpen("prefix", () =>
      openPrefixServer({ ...server, api }, registry.options),
    );
    const strategy = await openWithPrefill(
      createServerTextModel(prefixServer),
      await prefixServer.prefillsThink(signal),
    );
    return { ...strategy, name: prefixServer.name, kind: "prefix", prices };
  }

  // Ollama stores GGUF files without an extension.
  const path = resolveUserPath(model);
  const stats = statSync(path, { throwIfNoEntry: false });
  if (stats?.isFile()) {
    const { openGguf } = await import("../clients/gguf/model.ts");
    const { threads, device } = local ?? {};
    const gguf = await registry.getOrOpen("gguf", () => openGguf({ path, contextTokens, threads, device }, signal));
    return { ...(await openWithPrefill(gguf.complete, gguf.prefillsThink)), name: model, kind: "gguf" };
  }
  if (!stats && /\.gguf$/i.test(model)) throw new NotFoundError(`${path}: no such file`);

  const { writer, located } = await registry.openGenerator(model);
  const strategy =
    getPlannedAspects(writer.renderer.format).length > 0
      ? createTrainedStrategy(writer)
      : await openWithPrefill(createLocalTextModel(writer), writer.renderer.thinkPrefill !== "");
  return { ...strategy, name: model, kind: "embedded", base: located.pinnedName };
}
