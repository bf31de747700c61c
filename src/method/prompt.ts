export interface Message {
  role: "system" | "user" | "assistant";
  content: string;
}

/** What a model is asked to write. */
export interface Prompt {
  instruction: string;
  system?: string;
  /** Earlier turns of a chat, without their reasoning. */
  history?: Message[];
}

/** The text of each aspect, by its tag. */
export type Plan = Record<string, string>;

/** One row of data. Cold-start rows have an answer; RL and evaluation need only the prompt. */
export interface Example extends Prompt {
  plan?: Plan;
  reasoning?: string;
  answer?: string;
}

export function toMessages({ system, history = [], instruction }: Prompt): Message[] {
  const systemMessages: Message[] = system === undefined ? [] : [{ role: "system", content: system }];
  return [...systemMessages, ...history, { role: "user", content: instruction }];
}

/** The request with whatever was said before it, as one text to quote. */
export function formatTranscript(prompt: Prompt): string {
  const turns = toMessages(prompt).map(({ role, content }) => `${role}: ${content}`);
  return turns.length > 1 ? turns.join("\n\n") : prompt.instruction;
}
