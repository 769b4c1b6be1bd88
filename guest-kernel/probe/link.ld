/* One segment, starting with boot.s, which computes descriptor fields from this address. */
ENTRY(start)
PHDRS { image PT_LOAD FLAGS(7); }
SECTIONS {
    . = 0x1000000;
    .text : { KEEP(*(.boot)) *(.text .text.*) *(.rodata .rodata.*) *(.got) } :image
    .data : ALIGN(4096) { *(.data .data.*) } :image
    .bss : { *(.bss .bss.*) } :image
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .comment .note.*) }
}
