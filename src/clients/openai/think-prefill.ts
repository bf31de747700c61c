// A server without a reasoning parser returns the reasoning as content. If its chat template opens the think block and
// the reply is truncated inside it, the content has no tag at all.
import { THINK } from "../../method/format.ts";
import { findThinkPrefill, splitThinkBlock } from "../../method/think-block.ts";
import type { Generate } from "../chat-model.ts";
import { RequestError } from "../http/request-error.ts";
import type { RetryingClient } from "./client.ts";
import type { HttpClient } from "./http.ts";
import { createDialect } from "./prefix-dialects.ts";
import type { PrefixApi } from "./settings.ts";

/** Restores the opening tag of such a reply. `getApi` returns the kind of server, if it has been detected. */
export function restoreThinkPrefill(
  generate: Generate,
  { client, model, getApi }: { client: RetryingClient; model: string; getApi(): Promise<PrefixApi | undefined> },
): Generate {
  /** Undefined until the template or a complete reply has determined it. */
  let hasPrefill: boolean | undefined;

  async function inspectTemplate(signal: AbortSignal): Promise<boolean | undefined> {
    const api = await getApi();
    // Ollama always separates reasoning from content, and an unknown server does not render its template.
    if (api === undefined || api === "ollama") return undefined;
    const renderPrompt = (http: HttpClient): Promise<string> =>
      createDialect(api, model, client.settings)
        .render(http, [{ role: "user", content: "Hello" }])
        .catch((error) => {
          // A proxy may forward only the chat route.
          if (error instanceof RequestError) return "";
          throw error;
        });
    return findThinkPrefill(await client.runOrThrow(renderPrompt, signal)) !== "";
  }

  return async (request, signal) => {
    const generation = await generate(request, signal);
    if ("failure" in generation || generation.hasHiddenReasoning) return generation;
    const { text, stop } = generation;
    if (text.includes(THINK.open)) return generation;
    if (splitThinkBlock(text).answer !== text) hasPrefill ??= true;
    else if (stop === "length") {
      const isTemplatePrefilled = hasPrefill ?? (await inspectTemplate(signal));
      hasPrefill ??= isTemplatePrefilled;
      if (hasPrefill) return { ...generation, text: THINK.open + text };
    }
    return generation;
  };
}
