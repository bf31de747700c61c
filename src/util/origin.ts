/** Whether both values are URLs with the same scheme, host and port. An API key is valid for one origin only. */
export function isSameOrigin(left: unknown, right: unknown): boolean {
  const [leftOrigin, rightOrigin] = [left, right].map((url) => URL.parse(`${url}`)?.origin);
  return leftOrigin !== undefined && leftOrigin === rightOrigin;
}
