// The usual forms of JSON Schema's formats, as regular expressions.
const HEX = '[0-9a-fA-F]';
const LEAP_YEAR = String.raw`\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00`;
const DATE = String.raw`(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|(${LEAP_YEAR})-02-29)`;
const HOUR_AND_MINUTE = String.raw`([01]\d|2[0-3]):[0-5]\d`;
const TIME = String.raw`${HOUR_AND_MINUTE}:[0-5]\d(\.\d{1,9})?(Z|[+-]${HOUR_AND_MINUTE})`;
const CLOCK_SPAN = String.raw`T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)`;
const LABEL = '[a-zA-Z0-9]([a-zA-Z0-9-]{0,29}[a-zA-Z0-9])?';
const HOST = String.raw`${LABEL}(\.${LABEL}){0,6}`;
const MAILBOX = String.raw`[\w!#$%&'*+/=?^{|}~-]`;
const OCTET = String.raw`(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`;
const GROUP = `${HEX}{1,4}`;
const URI_PART = String.raw`([\w.~!$&'()*+,;=:@/?-]|%${HEX}{2})`;

const groups = (most: number) => (most === 0 ? '' : `(${GROUP}(:${GROUP}){0,${most - 1}})?`);
const shortened = Array.from(
  { length: 8 },
  (_, before) => `${`${GROUP}:`.repeat(before) || ':'}:${groups(7 - before)}`,
);

function uri(path: string, fragment: string): string {
  const located = String.raw`//(([\w.:-]{1,64}@)?${HOST}(:\d{1,5})?)?([/?]${URI_PART}${path})?`;
  return String.raw`[a-z][a-z0-9+.-]{0,15}:(${located}|[\w+]${URI_PART}${path})(#${URI_PART}${fragment})?`;
}

/** For each format its widest form, and then any that have a bounded length. Those with none are refused. */
export const FORMATS = new Map<string, string[]>([
  ['date', [DATE]],
  ['time', [TIME]],
  ['date-time', [`${DATE}T${TIME}`]],
  ['duration', [String.raw`P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)(${CLOCK_SPAN})?|${CLOCK_SPAN}|\d+W)`]],
  [
    'email',
    [
      String.raw`${MAILBOX}+(\.${MAILBOX}+)*@(${LABEL}\.)+[a-zA-Z]{2,24}`,
      String.raw`${MAILBOX}{1,30}(\.${MAILBOX}{1,30}){0,3}@(${LABEL}\.){1,3}[a-zA-Z]{2,24}`,
    ],
  ],
  ['hostname', [HOST]],
  ['ipv4', [String.raw`${OCTET}(\.${OCTET}){3}`]],
  ['ipv6', [[`${GROUP}(:${GROUP}){7}`, ...shortened].join('|')]],
  ['uri', [uri('*', '*'), uri('{0,500}', '{0,80}')]],
  ['uuid', [`${HEX}{8}(-${HEX}{4}){3}-${HEX}{12}`]],
  ...'idn-email idn-hostname iri iri-reference uri-reference uri-template json-pointer relative-json-pointer regex'
    .split(' ')
    .map((name): [string, string[]] => [name, []]),
]);
