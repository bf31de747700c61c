// Ollama uses Go templates, not Jinja. The model's template is rendered with placeholder messages, and the text around
// the placeholders becomes the Go template.
import type { Message } from "../method/prompt.ts";
import { InputError } from "../util/errors.ts";
import type { GgufMetadata } from "./gguf-file.ts";
import type { ExportSource } from "./source.ts";
import { SAMPLING } from "./tokenizer.ts";

const PLACEHOLDER = "MessageMark";

export function formatModelfile({ renderer, config }: ExportSource, ggufFile: string, metadata: GgufMetadata): string {
  const { tokenizer, chat } = renderer;
  /** The texts before, between and after the messages, each as a Go string literal, so that none is interpreted. */
  function renderSeparators(...roles: Message["role"][]): string[] {
    const ids = renderer.encodeMessages(roles.map((role) => ({ role, content: PLACEHOLDER })));
    const text = tokenizer.decode(ids.slice(metadata["tokenizer.ggml.add_bos_token"] ? 1 : 0));
    return text.split(PLACEHOLDER).map((part) => `{{ ${JSON.stringify(part)} }}`);
  }
  // The generation prompt may have a think block that earlier assistant turns lack.
  const [opening, generationPrompt] = renderSeparators("user");
  const [, beforeAssistant, afterAssistant] = renderSeparators("user", "assistant", "user");

  // If the template has no system turn, the system text is prepended to the user's turn.
  let system = [opening, '{{ "\\n\\n" }}'];
  try {
    const parts = renderSeparators("system", "user");
    if (parts.length === 3) system = parts;
  } catch (error) {
    if (!(error instanceof InputError)) throw error;
  }
  const template =
    `{{ if .System }}${system[0]}{{ .System }}${system[1]}{{ else }}${opening}{{ end }}{{ range .Messages }}` +
    `{{ if eq .Role "user" }}{{ .Content }}` +
    `{{ else if eq .Role "assistant" }}${beforeAssistant}{{ .Content }}${afterAssistant}{{ end }}{{ end }}` +
    generationPrompt;
  // A Modelfile has no escapes. The GGUF lists every stop by its id as well.
  const stops = chat.stops.map((id) => tokenizer.decode([id])).filter((stop) => /^[^"\p{Cc}]+$/u.test(stop));
  const parameters = [
    ...stops.map((stop) => `stop "${stop}"`),
    `temperature ${SAMPLING.temperature}`,
    `top_p ${SAMPLING.topP}`,
    "top_k 0",
    "repeat_penalty 1",
    `num_ctx ${Math.min(config.contextLength, 8192)}`,
  ];
  const parameterLines = parameters.map((parameter) => `PARAMETER ${parameter}\n`);
  return `FROM ./${ggufFile}\nTEMPLATE """${template}"""\n${parameterLines.join("")}`;
}
