// JSON.parse turns 1.0 into 1, rounds large integers and moves integer-like keys to the front.
import { type Node, parseTree } from 'jsonc-parser';

/** How the reader's user holds the two things that JSON.parse changes. */
export interface Forms<Value> {
  /** A number without a fraction or an exponent. */
  integer(written: string): Value;
  object(members: [key: string, value: Value][]): Value;
}

/** `text` must be JSON, since errors are passed over. `Value` has room for lists and for JSON's other scalars. */
export function readExactly<Value>(text: string, forms: Forms<Value>): Value {
  const read = ({ type, children = [], value, offset, length }: Node): Value => {
    if (type === 'array') return children.map(read) as Value;
    if (type === 'object') return forms.object(children.map((member) => member.children?.map(read) as [string, Value]));
    const written = type === 'number' ? text.slice(offset, offset + length) : '';
    return /^-?\d+$/.test(written) ? forms.integer(written) : value;
  };
  return read(parseTree(text) as Node);
}
