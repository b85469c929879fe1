! The scene "steps" of table.c. The first argument is the name of the file, and BINDING the module to use.
program table
  use BINDING
  implicit none
  FILE_TYPE :: file
  integer :: rank, ranks, step, error
  character(len=4096) :: pattern, name

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  call get_command_argument(1, pattern)
  write (name, '(a,i0,a)') pattern(:index(pattern, '%') - 1), rank, trim(pattern(index(pattern, '%') + 2:))
  call MPI_File_open(MPI_COMM_WORLD, trim(name), MPI_MODE_CREATE + MPI_MODE_WRONLY + MPI_MODE_APPEND, &
                     MPI_INFO_NULL, file, error)
  do step = 0, 99
    if (rank == mod(step, ranks)) call say('header', .false.)
    call MPI_Barrier(MPI_COMM_WORLD, error)
    call say('row', .false.)
    call say('footer', .true.)
  end do
  call MPI_File_close(file, error)
  call MPI_Finalize(error)
contains
  subroutine say(what, ordered)
    character(len=*), intent(in) :: what
    logical, intent(in) :: ordered
    character(len=64) :: line
    write (line, '(a,1x,i0,1x,i0,a)') what, rank, step, new_line('a')
    if (ordered) then
      call MPI_File_write_ordered(file, line, len_trim(line), MPI_CHARACTER, MPI_STATUS_IGNORE, error)
    else
      call MPI_File_write_shared(file, line, len_trim(line), MPI_CHARACTER, MPI_STATUS_IGNORE, error)
    end if
  end subroutine
end program
