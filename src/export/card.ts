// The model card: what the model is, what it writes, and how to load it.
import { basename, isAbsolute } from "node:path";
import { stringify } from "yaml";
import { formatResponse, getPlannedAspects, joinSegments } from "../method/format.ts";
import type { QuantizationReport } from "./quantization.ts";
import { describeQuantization, type ExportFormat } from "./settings.ts";
import type { ExportSource } from "./source.ts";

const formatPythonUsage = (library: string, loader: string): string => `\`\`\`python
from ${library} import ${loader}
from transformers import AutoTokenizer, GenerationConfig

path = "."  # this directory, or its hub id
tokenizer = AutoTokenizer.from_pretrained(path)
model = ${loader}.from_pretrained(path)
messages = [{"role": "user", "content": "Write a poem about rain."}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
settings = GenerationConfig.from_pretrained(path, max_new_tokens=1024)
output = model.generate(**inputs, generation_config=settings)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
\`\`\``;

const USAGE: Record<ExportFormat, string> = {
  peft: formatPythonUsage("peft", "AutoPeftModelForCausalLM"),
  merged: formatPythonUsage("transformers", "AutoModelForCausalLM"),
  gguf: "```sh\nllama-server -m model.gguf\nollama create writer -f Modelfile && ollama run writer\n```",
};

const LIBRARIES: Record<ExportFormat, string> = { peft: "peft", merged: "transformers", gguf: "gguf" };

export function formatModelCard(
  { located, renderer }: ExportSource,
  { name, format, type, rounding }: { name: string; format: ExportFormat; type: string; rounding: QuantizationReport },
): string {
  const { pinnedName, checkpoint } = located;
  const [hubId, commit] = isAbsolute(pinnedName) ? [] : pinnedName.split("@");
  const base = hubId ? `\`${hubId}\` (commit ${commit})` : `\`${basename(pinnedName)}\``;
  const isTrained = checkpoint && !checkpoint.metadata.foreign;
  const header = {
    base_model: hubId,
    library_name: LIBRARIES[format],
    pipeline_tag: "text-generation",
    tags: isTrained ? ["dpwriter", "creative-writing"] : undefined,
  };
  const plan = Object.fromEntries(getPlannedAspects(renderer.format).map(({ tag }) => [tag, "…"]));
  const reply = joinSegments(
    formatResponse({ plan, reasoning: "reasoning", answer: "the answer" }, renderer.format, "en").flat(),
  );
  const stops = renderer.chat.stops.map((id) => `\`${renderer.tokenizer.decode([id])}\``).join(" or ");
  const sections = [
    `---\n${stringify(header)}---`,
    `# ${name}`,
    isTrained
      ? `${base}, fine-tuned with dpwriter, an implementation of [DPWriter](https://arxiv.org/abs/2601.09609).`
      : `${base}${checkpoint ? " with an adapter" : ""}, converted with dpwriter.`,
    "The base model's licence applies.",
    "## Replies",
    `${reply.replace(/^/gm, "    ")}\n\nA reply ends with ${stops}.`,
    "## Use",
    USAGE[format],
    "## Weights",
    `Stored as ${type}. ${describeQuantization(rounding)}`,
  ];
  return `${sections.join("\n\n")}\n`;
}
