import { type Message, toMessages } from "../../method/prompt.ts";
import type { Answered } from "../types.ts";

/** Without the system message: the paper's reward model was trained with none. */
export function toScoredMessages({ prompt, answer }: Answered): Message[] {
  return [...toMessages({ ...prompt, system: undefined }), { role: "assistant", content: answer }];
}
