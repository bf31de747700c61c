/** Parses the JSON object in `reply`, ignoring any code fence or text around it. */
export function extractJsonObject(reply: string): Record<string, unknown> | undefined {
  try {
    return JSON.parse(reply.slice(reply.indexOf("{"), reply.lastIndexOf("}") + 1));
  } catch {
    return undefined;
  }
}
