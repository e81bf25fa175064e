/** A text's length as Python counts it, which is how clients read an offset. */
export function countCodePoints(text: string): number {
  return text.length - (text.match(/[\udc00-\udfff]/g)?.length ?? 0);
}
