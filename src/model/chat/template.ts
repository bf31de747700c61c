import { Template } from "@huggingface/jinja";
import { z } from "zod";
import type { Message } from "../../method/prompt.ts";
import { withErrorContext } from "../../util/files.ts";
import { validate } from "../../util/validation.ts";
import type { TokenizerSettings } from "../tokenizer/files.ts";
import type { Tokenizer } from "../tokenizer/tokenizer.ts";

interface ChatTemplate {
  render(messages: readonly Message[], addGenerationPrompt: boolean): string;
  /** The Jinja source for other tools, with the date inlined. */
  portableSource: string;
}

const CHATML =
  "{{ leading_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}" +
  "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

const PLAIN_TEXT =
  "{{ leading_token }}{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}" +
  "{{ eos_token if m.role == 'assistant' else '\\n\\n' }}{% endfor %}" +
  "{% if add_generation_prompt %}Assistant:\n{% endif %}";

/** @huggingface/jinja lets a template redefine `strftime_now`, but ignores a caller's value for it. */
const FIXED_DATE_PREAMBLE = "{% set strftime_now = pinned_strftime %}\n";

/** Compiles `override`, else the model's chat template, else a default template for a base model. */
export function compileChatTemplate(
  settings: TokenizerSettings,
  tokenizer: Tokenizer,
  date: string,
  override?: string,
): ChatTemplate {
  const today = new Date(validate(date, z.iso.date("expected YYYY-MM-DD"), `The chat date "${date}"`));
  const hasChatMl = ["<|im_start|>", "<|im_end|>"].every((token) => tokenizer.idOf(token) !== undefined);
  const source = override || settings.chatTemplate || (hasChatMl ? CHATML : PLAIN_TEXT);
  const origin = override ? "An adapter's tokenizer" : settings.templateFile;
  const withTemplateContext = <T>(action: () => T): T =>
    withErrorContext(`${origin}: the chat template failed`, action);

  // Jinja reads any line ending in a template as "\n".
  const template = withTemplateContext(() => new Template(FIXED_DATE_PREAMBLE + source.replace(/\r\n?/g, "\n")));
  const variables = {
    ...settings.namedTokens,
    leading_token: tokenizer.leadingToken ?? "",
    tools: null,
    documents: null,
    pinned_strftime: (format: string) => strftime(today, format),
  };
  return {
    render: (messages, addGenerationPrompt) =>
      withTemplateContext(() =>
        template.render({ ...variables, messages, add_generation_prompt: addGenerationPrompt }),
      ),
    portableSource: source
      .replace("{{ leading_token }}", () => variables.leading_token)
      .replaceAll("strftime_now is defined", "true")
      .replace(/strftime_now\(\s*(["'])(.*?)\1\s*\)/g, (_, quote, format) => quote + strftime(today, format) + quote),
  };
}

/** Python's `strftime` at midnight, in English whatever the machine's locale and time zone. */
function strftime(date: Date, format: string): string {
  const formatField = (options: Intl.DateTimeFormatOptions): string =>
    date.toLocaleDateString("en-US", { ...options, timeZone: "UTC" });
  const fields: Record<string, Intl.DateTimeFormatOptions> = {
    Y: { year: "numeric" },
    y: { year: "2-digit" },
    m: { month: "2-digit" },
    "-m": { month: "numeric" },
    b: { month: "short" },
    B: { month: "long" },
    d: { day: "2-digit" },
    "-d": { day: "numeric" },
    a: { weekday: "short" },
    A: { weekday: "long" },
  };
  const constants: Record<string, string> = { H: "00", M: "00", S: "00", "%": "%" };
  return format.replace(/%(-?.)/g, (match, code: string) =>
    code in fields ? formatField(fields[code]) : (constants[code] ?? match),
  );
}
