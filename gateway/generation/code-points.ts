/** A text's length as Python counts it, which is how clients read an offset. */
export function countCodePoints(text: string): number {
  let count = text.length;
  for (let index = 1; index < text.length; index++) if (text.charCodeAt(index) >> 10 === 0xdc00 >> 10) count--;
  return count;
}
