/** Some memory was not to be had. Nothing else is wrong, so less work may succeed. */
export class OutOfMemory extends Error {}
