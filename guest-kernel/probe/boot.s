# All that runs in ring 0. Software KVM emulates ring 0 slowly, so the tables are laid out here
# rather than built, and a sleep and wake take four instructions.

.set BASE, 0x1000000
.set KERNEL_CODE, 0x08
.set USER_CODE, 0x18 + 3
.set USER_DATA, 0x20 + 3
# I/O privilege level 3. Software KVM goes by the TSS alone, and QEMU 7 ignores the TSS after a restore.
.set USER_FLAGS, 0x3002
.set TASK, 0x28
.set SERIAL_VECTOR, 0x24
# Present, writable, user and already accessed, so that using an entry never dirties its page.
.set TABLE, 0x27
.set LARGE_PAGE, 0xe7

.macro gate handler
    .word \handler - start, KERNEL_CODE, 0x8e00, BASE >> 16
    .quad 0
.endm

# A fault on one of these escalates to a triple fault.
.macro absent_gates count
    .rept \count
    .quad 0x0e0000000000, 0
    .endr
.endm

.section .boot, "awx"
.global start
start:
    lea rsp, [rip + boot_frame]
    lea rax, [rip + top_table]
    mov cr3, rax
    mov rax, cr4
    or eax, 0x600                   # OSFXSR and OSXMMEXCPT
    mov cr4, rax
    mov rax, cr0
    and eax, ~0xc                   # EM and TS
    mov cr0, rax
    lgdt [rip + gdt_pointer]
    lidt [rip + idt_pointer]
    mov eax, TASK
    ltr ax
    mov rdi, rsi                    # boot_params
    iretq

# `hlt` in ring 3 is a general protection fault, which lands here.
sleep:
    sti
    hlt
# Nothing is live across a sleep, so waking starts the command loop afresh.
wake:
    lea rsp, [rip + wake_frame]
    iretq

# Ring 3 runs with interrupts off, until it is told otherwise. Its stack is aligned as if after a call.
.balign 16
boot_frame:
    .quad {boot}, USER_CODE, USER_FLAGS, user_stack - 8, USER_DATA
wake_frame:
    .quad {serve}, USER_CODE
.global wake_flags
wake_flags:
    .quad USER_FLAGS, user_stack - 8, USER_DATA

gdt:
    .quad 0
    .quad 0x00af9b000000ffff, 0x00cf93000000ffff
    .quad 0x00affb000000ffff, 0x00cff3000000ffff
    .word tss_end - tss - 1, tss - start, 0x8900, (BASE >> 24) << 8
    .quad 0
gdt_pointer:
    .word gdt_pointer - gdt - 1
    .quad gdt

.balign 16
idt:
    absent_gates 13
    gate sleep
    absent_gates (SERIAL_VECTOR-14)
    gate wake
    absent_gates 2
    gate wake                       # the PIC's spurious interrupt
idt_pointer:
    .word idt_pointer - idt - 1
    .quad idt

.balign 16
tss:
    .long 0
    .quad kernel_stack
    .fill 90, 1, 0
    .word 104
    .fill 0x400 / 8, 1, 0           # ring 3 may use the ports below 0x400
    .byte 0xff
tss_end:

# An identity map. Only the first 32 MiB are here; ring 3 adds the arena.
.section .data.tables, "aw"
.balign 4096
top_table:
    .quad gigabyte_table + TABLE
    .fill 511, 8, 0
.global gigabyte_table
gigabyte_table:
    .quad first_directory + TABLE
    .fill 511, 8, 0
.global first_directory
first_directory:
    .set address, 0
    .rept 16
    .quad address + LARGE_PAGE
    .set address, address + 0x200000
    .endr
    .fill 512 - 16, 8, 0

# Both stacks and the probe's state share one page, the only one that a ping dirties.
.section .bss.state, "aw", @nobits
.balign 4096
    .skip 3072
user_stack:
    .skip 256
kernel_stack:
.global state
state:
    .skip 768
.global directories
directories:
    .skip 4096 * {gigabytes}
