/** Removes the `@commit` suffix of a pinned hub id, for display and for servers. */
export function removeCommitSuffix(name: string): string {
  return name.replace(/@[0-9a-f]{40}$/, "");
}
